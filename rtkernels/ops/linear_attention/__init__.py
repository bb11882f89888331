"""Linear attention: layers whose memory is a state of fixed size."""
