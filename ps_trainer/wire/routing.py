"""Which server holds which of the dense weights. Keys are routed by `table.keys.server_of`."""


def dense_slices(size: int, servers: int) -> list[slice]:
    return [slice(size * server // servers, size * (server + 1) // servers) for server in range(servers)]
