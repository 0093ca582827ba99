"""The ASGI application: every route, behind the middleware."""
