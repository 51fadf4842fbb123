"""Running services. As a package, its files share their servers and end them together."""
