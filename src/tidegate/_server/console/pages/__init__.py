"""One module for each link of the navigation, with the actions of its pages."""
