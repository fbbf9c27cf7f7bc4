"""The portal: the pages that a vendor's customer opens with a link, about its own tenant."""
