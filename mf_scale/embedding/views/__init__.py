"""Views: the few coordinates of a population that the outer kernel sees."""
