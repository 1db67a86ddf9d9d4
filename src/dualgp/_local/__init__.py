"""Sites that stay on their rows: the dense posterior, and the one kept among near neighbours."""
