"""The JSON bodies of the gateway's APIs, as frozen structs that the server and the client both import."""
