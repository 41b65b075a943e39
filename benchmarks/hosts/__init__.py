"""Large values between hosts: trpc beside its peers, and beside the limits of a socket."""
