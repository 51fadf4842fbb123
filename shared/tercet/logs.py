"""One log format for every process, on standard error."""

import logging


def configure(service: str, level: str) -> None:
    logging.basicConfig(format=f"%(asctime)s %(levelname)-7s {service:<7} %(message)s", datefmt="%H:%M:%S", force=True)
    for package in ("tercet", "tercet_gateway", "tercet_render", "tercet_worker"):
        logging.getLogger(package).setLevel(level.upper())
