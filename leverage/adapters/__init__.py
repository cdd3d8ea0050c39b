"""Models from other libraries. Each adapter imports its library only when it is called."""
