"""Many runs at once: spaces become a plan, the runner fills a ledger, and a result reads it."""
