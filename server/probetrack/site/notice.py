"""The text of a sign for the entrance."""

from probetrack.site.plan import Site
from probetrack.site.privacy import MAX_RETENTION_DAYS

_DEFAULT_PURPOSE = "to learn how many people are here, where, and for how long"


def render_entrance_notice(site: Site) -> str:
    """Return the notice. Missing `operator` and `contact` become placeholders in brackets."""
    privacy = site.privacy
    retention_template = (
        "Where each code was seen is kept for up to {}, and authorised staff can look at it."
    )
    retention_texts = {
        "standard": retention_template.format(f"{MAX_RETENTION_DAYS} days"),
        "short": retention_template.format("24 hours"),
        "count-only": "Where each code was seen is not stored, and is forgotten after the visit.",
    }
    paragraphs = [
        f"Wi-Fi signals are measured at {site.name}",
        "Sensors here listen to the signals that phones and other devices send when they look for"
        " Wi-Fi networks, and estimate where each device is."
        f" Purpose: {(privacy.purpose or _DEFAULT_PURPOSE).rstrip('.')}.",
        "Your device's address is replaced by a code at once. The code changes every day at"
        f" {site.day_start_hour:02}:00, so a visit cannot be linked to one on another day."
        " No network names, messages or browsing are recorded.",
    ]
    if site.tracking.link_addresses:
        paragraphs[-1] += " If the address changes during a visit, its codes may be joined."
    paragraphs.append(
        f"{retention_texts[privacy.profile]} Totals, which describe no single device, are kept."
    )
    if private_zones := [zone.name or zone.id for zone in site.zones if zone.private]:
        paragraphs.append(f"No position is kept in: {', '.join(private_zones)}.")
    paragraphs += [
        "To take no part, turn Wi-Fi off in your device's settings. A device with a fixed address"
        " can also be excluded on request.",
        f"Responsible: {privacy.operator or '[who is responsible]'}\n"
        f"Questions and objections: {privacy.contact or '[how to reach them]'}",
    ]
    return "\n\n".join(paragraphs) + "\n"
