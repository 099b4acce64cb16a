"""Pages and figures on runs and studies."""
