"""An HTTP server on loopback, and its client. One request in 40 has to rebuild an index."""

import http.client
import http.server
import itertools
import threading
import time

from control import burn, has, note_step, run


def rebuild_index():
    time.sleep(0.5)


def search(query):
    if query % 40 == 39 and has("cold_index"):
        rebuild_index()
    burn(0.004)
    time.sleep(0.02)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        search(int(self.path[1:]))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


class Server(http.server.HTTPServer):
    def server_bind(self):
        """HTTPServer's own looks the host's name up."""
        self.socket.bind(self.server_address)


def ask(port):
    for query in itertools.count():
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", f"/{query}")
        connection.getresponse()
        connection.close()
        note_step()
        time.sleep(0.012)


def serve(_):
    server = Server(("127.0.0.1", 0), Handler)
    threading.Thread(target=ask, args=(server.socket.getsockname()[1],), daemon=True).start()
    server.serve_forever()


run(serve)
