"""One module for each group of routes. Each has a `router`, listed in `app.ROUTERS`."""
