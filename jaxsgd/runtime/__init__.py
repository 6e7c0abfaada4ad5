"""From a request to compiled programs, and the host loop that advances them."""
