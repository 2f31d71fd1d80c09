"""Where finished turns are kept. Unsent text never comes here."""
