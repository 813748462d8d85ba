"""What all ops share: argument checks, the primitive factories and their lowerings."""
