"""Tools for jaxprs and caching, which know nothing of training."""
