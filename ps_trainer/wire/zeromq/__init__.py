"""The transport of `cluster.transport: zmq`. Only this package imports ZeroMQ."""
