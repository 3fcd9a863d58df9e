"""Fetch the chart library that report pages carry. Needs npm, which checks the package's digest."""

import gzip
import subprocess
import tarfile
import tempfile
from pathlib import Path

VERSION = "6.1.0"
PAGE = Path(__file__).resolve().parents[1] / "src/ecosched/reports/render/page"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["npm", "pack", "--silent", f"echarts@{VERSION}"], cwd=folder, check=True)
        with tarfile.open(Path(folder, f"echarts-{VERSION}.tgz")) as package:
            script, *licences = (
                package.extractfile(f"package/{name}").read()
                for name in (
                    "dist/echarts.common.min.js",
                    "NOTICE",
                    "LICENSE",
                    "licenses/LICENSE-d3",
                )
            )
    if b"</script" in script.lower() or b"<!--" in script:
        raise SystemExit("This release cannot stand inside a <script> element as it is.")
    (PAGE / "echarts.min.js.gz").write_bytes(gzip.compress(script, mtime=0))
    (PAGE / "echarts.LICENSE").write_bytes(b"\n\n".join(licences))


if __name__ == "__main__":
    main()
