"""`tercet chat` and `tercet status`: clients of a running gateway."""
