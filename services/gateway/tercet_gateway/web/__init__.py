"""What every route needs of HTTP: keys, bodies, errors, and sending a reply for as long as its client stays."""
