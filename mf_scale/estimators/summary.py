"""What a fit chose and how it went."""

from typing import Any

from mf_scale.runtime.text import on_one_line


class Summary(dict[str, Any]):
    """A JSON-ready dict that prints as a short report."""

    def __str__(self) -> str:
        lines = []
        for section, content in self.items():
            if isinstance(content, dict):
                lines.append(section)
                lines += [f"  {key:<23}{_brief(value)}" for key, value in content.items()]
            elif content:
                lines += [section, *(f"  {item}" for item in content)]
        return "\n".join(lines)


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_brief(item)}" for key, item in value.items())
    if isinstance(value, list):
        return f"[{', '.join(map(_brief, value[:6]))}{', ...' if len(value) > 6 else ''}]"
    if isinstance(value, float):
        return f"{value:.3g}"
    return f"{value:,}" if type(value) is int else on_one_line(value)
