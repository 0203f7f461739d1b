"""Independence Metropolis for posteriors that are near Gaussian, with NUTS for the rest.

Its proposals do not depend on the chain's state, so one compiled call evaluates many, and a bag
needs a few gradients where NUTS needs over a hundred. A poor proposal leaves the chain's target
exact but may never visit a part of it, so most of this folder looks for such parts.
"""
