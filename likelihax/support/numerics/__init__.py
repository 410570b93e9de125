"""Small linear algebra, special functions and links."""
