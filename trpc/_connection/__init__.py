"""What a client's and a server's end of a connection have in common.

- `base` has the two tasks that read and write, and `Connection`, which each end extends.
- `stream` is the reading end of a stream, and `outlet` the sending end. Streams go both ways.
- `devices` waits for copies from and to a GPU.
- `failures` turns exceptions into what crosses the wire, and that into callers' errors.
"""
