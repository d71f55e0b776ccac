"""Loads the cluster configuration from a kubeconfig, or from the current pod's ServiceAccount."""

import base64
import os

from markov import (
    SERVICE_ACCOUNT_TOKEN,
    Json,
    ListOf,
    MapOf,
    MarkovError,
    StepContext,
    StepError,
    ValidationError,
    Validator,
    describe_error,
    format_suggestion,
    parse_any,
    parse_boolean,
    parse_map,
    parse_string,
    read_yaml,
    validate_value,
)

SERVICE_ACCOUNT_DIRECTORY = os.path.dirname(SERVICE_ACCOUNT_TOKEN)
# These keys are rejected, because ignoring one would change the identity or the network route of a request.
UNSUPPORTED_KEYS = ("auth-provider", "username", "as", "as-groups", "proxy-url")


class ConfigEntry:
    """A mapping in a kubeconfig: the whole file, a context, a cluster, a user or an exec plugin.

    `label` names it in error messages, and its relative paths are resolved against `directory`.
    """

    def __init__(self, label: str, fields: Json, directory: str) -> None:
        self.label = label
        self.directory = directory
        self.fields: dict[str, Json] = validate_value(parse_map, fields or {}, label)

    def get_value(self, key: str, validator: Validator = parse_string) -> Json:
        """Return the validated value at `key`, or None if it is absent or an empty string."""
        value = self.fields.get(key)
        if value in (None, ""):
            return None
        return validate_value(validator, value, f"{self.label}: {key}")

    def resolve_path(self, key: str) -> str | None:
        path = self.get_value(key)
        return os.path.join(self.directory, path) if path else None

    def read_content(self, key: str) -> bytes | None:
        """Return a certificate or key that is embedded as `<key>-data`, or is in the file that `key` names."""
        if encoded_content := self.get_value(f"{key}-data"):
            try:
                return base64.b64decode(encoded_content)
            except ValueError:
                raise ValidationError(f"{self.label}: {key}-data is not base64") from None
        path = self.resolve_path(key)
        return read_bytes(path, f"{self.label}: {key}") if path else None


class Cluster:
    """The API server's URL and TLS settings, the user's credential settings, and the default namespace."""

    def __init__(self, cluster: ConfigEntry, user: ConfigEntry, namespace: str | None) -> None:
        reject_unsupported_keys(cluster)
        reject_unsupported_keys(user)
        server = cluster.get_value("server")
        if not server:
            raise ValidationError(f"{cluster.label} has no server")
        if "://" not in server:
            server = f"https://{server}"
        self.label = cluster.label
        self.user = user
        self.namespace = namespace or "default"
        self.server: str = server.rstrip("/")
        self.tls_server_name: str | None = cluster.get_value("tls-server-name")
        self.is_insecure = bool(cluster.get_value("insecure-skip-tls-verify", parse_boolean))
        self.certificate_authority = cluster.read_content("certificate-authority")
        self.extensions = cluster.get_value("extensions", ListOf(MapOf(parse_any))) or []


def reject_unsupported_keys(entry: ConfigEntry) -> None:
    for key in UNSUPPORTED_KEYS:
        if entry.fields.get(key):
            remedy = "set https_proxy" if key == "proxy-url" else "use a token, a certificate or exec"
            raise ValidationError(f'{entry.label}: "{key}" is not supported; {remedy}')


def read_bytes(path: str, label: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise StepError(f"{label}: {describe_error(error)}") from error


def has_service_account() -> bool:
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST")) and os.path.exists(SERVICE_ACCOUNT_TOKEN)


def list_default_kubeconfigs() -> list[str]:
    """Return the existing files in KUBECONFIG. ~/.kube/config is used only if that is unset or empty."""
    path_list = os.environ.get("KUBECONFIG") or "~/.kube/config"
    return [path for path in map(os.path.expanduser, path_list.split(os.pathsep)) if os.path.exists(path)]


def is_cluster_configured(context: StepContext) -> bool:
    """Return whether any source of cluster configuration exists, without reading or validating it."""
    return bool(context.settings.kubeconfig or has_service_account() or list_default_kubeconfigs())


def load_cluster(kubeconfig: str | None) -> Cluster:
    """Load the first of: `kubeconfig`, the files in KUBECONFIG, the pod's ServiceAccount, ~/.kube/config."""
    if kubeconfig:
        return load_kubeconfig_cluster([os.path.expanduser(kubeconfig)])
    path_list = os.environ.get("KUBECONFIG")
    if has_service_account() and not path_list:
        return load_service_account_cluster()
    if paths := list_default_kubeconfigs():
        return load_kubeconfig_cluster(paths)
    if path_list:
        raise StepError(f"KUBECONFIG names no file that exists: {path_list}")
    raise StepError("no Kubernetes cluster is configured: give --kubeconfig, set KUBECONFIG, or create ~/.kube/config")


def load_service_account_cluster() -> Cluster:
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    server = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    label = "the pod's ServiceAccount"
    return Cluster(
        ConfigEntry(label, {"server": server, "certificate-authority": "ca.crt"}, SERVICE_ACCOUNT_DIRECTORY),
        ConfigEntry(label, {"tokenFile": "token"}, SERVICE_ACCOUNT_DIRECTORY),
        read_bytes(f"{SERVICE_ACCOUNT_DIRECTORY}/namespace", label).decode().strip(),
    )


def load_kubeconfig_cluster(paths: list[str]) -> Cluster:
    """Load the current context of the merged files. For each name, the first file that defines it has precedence."""
    files = [read_kubeconfig(path) for path in paths]
    location = ", ".join(file.label for file in files)
    context_name = next(filter(None, (file.get_value("current-context") for file in files)), None)
    if not context_name:
        raise MarkovError(f"{location}: no current-context is set; choose one with `kubectl config use-context`")

    def get_entry(kind: str, name: str) -> ConfigEntry:
        definitions: dict[str, tuple[ConfigEntry, Json]] = {}
        for file in files:
            for item in file.get_value(f"{kind}s", ListOf(parse_map)) or ():
                definitions.setdefault(str(item.get("name")), (file, item.get(kind)))
        if name not in definitions:
            raise MarkovError(f'{location}: there is no {kind} "{name}"{format_suggestion(name, definitions)}')
        file, fields = definitions[name]
        return ConfigEntry(f'{file.label}: {kind} "{name}"', fields, file.directory)

    context = get_entry("context", context_name)
    if user_name := context.get_value("user"):
        user = get_entry("user", user_name)
    else:
        user = ConfigEntry(context.label, {}, "")
    return Cluster(get_entry("cluster", context.get_value("cluster") or ""), user, context.get_value("namespace"))


def read_kubeconfig(path: str) -> ConfigEntry:
    document = read_yaml(read_bytes(path, "cannot read the kubeconfig"), path)
    if document is not None and not isinstance(document, dict):
        raise MarkovError(f"{path} is not a kubeconfig: its top-level value is not a map")
    return ConfigEntry(path, document, os.path.dirname(os.path.abspath(path)))
