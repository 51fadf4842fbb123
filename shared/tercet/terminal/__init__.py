"""`tercet chat` and `tercet status`: clients of a running gateway, which need only the standard library."""
