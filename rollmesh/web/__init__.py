"""HTTP servers, middleware and clients."""
