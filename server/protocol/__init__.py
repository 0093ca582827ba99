"""Request fields and reply writers that several protocols share."""
