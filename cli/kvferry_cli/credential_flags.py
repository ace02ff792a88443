"""The security flags that servers and the commands that call them have in common."""

from pathlib import Path
from typing import Annotated, Any

import typer

SECRET_VARIABLE = "KVFERRY_CLUSTER_SECRET"


def security_flag(text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Security", **settings)


ClusterSecretFile = Annotated[
    Path | None, security_flag(f"Cluster secrets, one to a line. Or set {SECRET_VARIABLE}.")
]
Certfile = Annotated[Path | None, security_flag("This side's TLS certificate chain.")]
Keyfile = Annotated[Path | None, security_flag("The certificate's private key.")]
CaCerts = Annotated[Path | None, security_flag("Authorities that the other side's must come from.")]
PeerName = Annotated[
    str | None,
    security_flag("The name in a dialled server's certificate.", show_default="its address"),
]
