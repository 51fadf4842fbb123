"""Kubernetes on the node: the control plane, containerd, the kubelet, kube-proxy and CoreDNS."""

import json
import secrets
import time

import trustme

from tests.cluster.node import ADDRESS
from tests.support.cluster import Cluster

_POD_RANGE, _API, _KUBECONFIG = "10.244.0.0/24", "https://127.0.0.1:6443", "/config/node.kubeconfig"
_CONTAINERD = """
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:check"
disable_cgroup = true
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
cni = {bin_dir = "/tools/debian/usr/lib/cni", conf_dir = "/config/cni"}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {NoNewKeyring = true}
"""
_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {"type": "ptp", "ipam": {"type": "host-local", "subnet": _POD_RANGE, "routes": [{"dst": "0.0.0.0/0"}]}}
    ],
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "featureGates": {"KubeletInUserNamespace": True},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "resolvConf": "",
    "clusterDNS": [ADDRESS],
    "clusterDomain": "cluster.local",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    # The disk is the machine's, and however full it is, an image that was removed could not be pulled again.
    "evictionHard": {"memory.available": "100Mi"},
    "imageGCHighThresholdPercent": 100,
}
_PROXY = {
    "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
    "kind": "KubeProxyConfiguration",
    "clientConnection": {"kubeconfig": _KUBECONFIG},
    "mode": "nftables",
    "clusterCIDR": _POD_RANGE,
    "oomScoreAdj": 0,
    "conntrack": {"maxPerCore": 0, "min": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
}
# Answers live for 30 s, as in most clusters. There is no forwarder.
_COREDNS = f"""
.:53 {{
    bind {ADDRESS}
    errors
    kubernetes cluster.local {{
        kubeconfig {_KUBECONFIG}
        ttl 30
    }}
    cache 30
}}
"""


def wait_until(node, check, what, timeout_s=600):
    """The timeout guards against a hang, and is no measure of speed."""
    deadline = time.monotonic() + timeout_s
    while not (result := check()):
        node.check_daemons()
        node.keep_pod_logs()
        assert time.monotonic() < deadline, f"Gave up waiting for {what}. The logs are in {node.folder / 'logs'}."
        time.sleep(0.5)
    return result


def is_ready(pod_or_node):
    conditions = pod_or_node["status"].get("conditions", [])
    return any((one["type"], one["status"]) == ("Ready", "True") for one in conditions)


def start_kubernetes(node):
    cluster = _configure(node.config)
    node.start("containerd", "--config=/config/containerd.toml")
    node.start("etcd", "--data-dir=/run/etcd")
    node.start(
        *("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--token-auth-file=/config/tokens.csv"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *("--tls-cert-file=/config/cert.pem", "--tls-private-key-file=/config/key.pem"),
        *("--service-account-key-file=/config/key.pem", "--service-account-signing-key-file=/config/key.pem"),
        *("--service-account-issuer=tests", "--service-cluster-ip-range=10.96.0.0/24"),
        "--kubelet-preferred-address-types=InternalIP",
    )
    wait_until(node, cluster.ready, "the API server", 120)
    for archive in sorted(node.folder.glob("images/*.tar")):
        node.run("ctr", "--namespace=k8s.io", "images", "import", f"/images/{archive.name}")
    for program in ("kube-controller-manager", "kube-scheduler"):
        node.start(program, f"--kubeconfig={_KUBECONFIG}", "--secure-port=0", "--leader-elect=false")
    node.start("kubelet", "--config=/config/kubelet.json", f"--kubeconfig={_KUBECONFIG}", f"--node-ip={ADDRESS}")
    node.start("kube-proxy", "--config=/config/proxy.json")
    node.start("coredns", "-conf=/config/Corefile")
    wait_until(node, lambda: any(map(is_ready, cluster.http.get("/api/v1/nodes").json()["items"])), "the node", 120)
    return cluster


def _configure(folder):
    authority, token = trustme.CA(), secrets.token_hex(16)
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    cluster = Cluster(folder, _API, token)
    files = {
        "cert.pem": certificate.cert_chain_pems[0].bytes().decode(),
        "key.pem": certificate.private_key_pem.bytes().decode(),
        "tokens.csv": f"{token},admin,admin,system:masters\n",
        "node.kubeconfig": cluster.kubeconfig.read_text().replace(json.dumps(str(folder / "ca.pem")), '"ca.pem"'),
        "containerd.toml": _CONTAINERD,
        "cni/pods.conflist": json.dumps(_NETWORK),
        "kubelet.json": json.dumps(_KUBELET),
        "proxy.json": json.dumps(_PROXY),
        "Corefile": _COREDNS,
    }
    (folder / "cni").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    return cluster


def add_local_volume(cluster, name, namespace, claim, access_mode):
    """The node's /var/volumes/NAME, kept for that claim. It stands in for a storage class."""
    on_node = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
    spec = {
        "local": {"path": f"/var/volumes/{name}"},
        "capacity": {"storage": "1Ti"},
        "accessModes": [access_mode],
        "claimRef": {"namespace": namespace, "name": claim},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [on_node]}},
    }
    cluster.create("/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": spec})
