"""The networks, with the parameter names that diffusers uses."""
