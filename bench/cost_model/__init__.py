"""Times the Hopper kernel's configurations, and fits the cost model to those timings."""
