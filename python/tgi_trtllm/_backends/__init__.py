"""The backends. Each has a module `backend` with one entry point:

    run(port: _native.Port, model: Model, options: BackendOptions) -> None

It is called on a thread of its own, loads, opens the port, and returns when the router shuts it
down. An exception before the port opens is a start-up error; a later one is fatal.
"""
