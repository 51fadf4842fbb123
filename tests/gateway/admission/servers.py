"""Redis servers with a password, TLS, a replica or a sentinel."""

import redis
import trustme

from tests.support.processes import Process, free_port


class Certificates:
    def __init__(self, folder, name="127.0.0.1"):
        authority, self.ca, self.own = trustme.CA(), folder / f"{name}-ca.pem", folder / f"{name}.pem"
        authority.cert_pem.write_to_path(self.ca)
        authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(self.own)


class GuardedRedis(Process):
    """With `watching`, the lines of its configuration, it is a sentinel."""

    def __init__(self, folder, *flags, password=None, tls=None, watching=()):
        port, self._greeting = free_port(), "+monitor" if watching else "Ready to accept"
        (config := folder / f"{port}.conf").write_text("".join(f"sentinel {line}\n" for line in watching))
        role = ["--sentinel"] if watching else ["--save", "", "--dbfilename", f"{port}.rdb"]
        command = ["redis-server", config, *role, "--bind", "127.0.0.1", "--port", 0 if tls else port, *flags]
        if password:
            command += ["--requirepass", password]
        if tls:
            command += ["--tls-port", port, "--tls-cert-file", tls.own, "--tls-key-file", tls.own]
            command += ["--tls-ca-cert-file", tls.ca, "--tls-auth-clients", "no", "--tls-replication", "yes"]
        secure = {"ssl": True, "ssl_ca_certs": str(tls.ca), "ssl_check_hostname": False} if tls else {}
        self.client = redis.Redis("127.0.0.1", port, password=password, decode_responses=True, **secure)
        super().__init__(command, folder, port)

    def start(self):
        super().start()
        self.wait_for(self._greeting)
