"""The page at `/`, driven in a browser. As a package, its files share their fixtures and end them together."""
