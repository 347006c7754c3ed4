"""`cupynn fit`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from cupynn.cli.messages import plain_warnings

_INTERRUPTED = 130  # What a shell reports for Ctrl-C.
_MISMATCH = 3  # The files were written, but the surface is not the input's. Click itself uses 1 and 2.

_SHARED = [
    click.argument("source", metavar="[INPUT]", required=False, type=click.Path(readable=False)),
    click.option("--out", metavar="DIR", required=True, help="The folder for the results. It is made if need be."),
    click.option("--steps", metavar="N", type=int, help="Training steps in all. The default depends on the device."),
    click.option("--batch-size", metavar="N", type=int, help="Points in a step. The default depends on the device."),
    click.option("--device", metavar="cpu|cuda|cuda:N", help="By default, the GPU if there is one."),
    click.option("--resume", is_flag=True, help="Go on from the checkpoint in DIR, with its settings as the defaults."),
    click.option("--quiet", "-q", is_flag=True, help="Show no progress bar."),
]
_SECONDS = click.option(
    "--seconds", metavar="S", type=float, help="Train for so long in all, without loading and compiling."
)
_DOWNSCALE = click.option("--downscale", metavar="F", type=float, help="Divide the pictures' sides by this.")


def _shared_parameters(function: Callable[..., None]) -> Callable[..., None]:
    for decorate in reversed(_SHARED):
        function = decorate(function)
    return function


@click.group()
def fit() -> None:
    """Fit a field to a surface, to a picture, or to photographs of a scene."""


@fit.command()
@_shared_parameters
@click.option("--keep-sides", is_flag=True, help="The input already faces the air, even if inward, as a room does.")
@click.option("--keep-open", is_flag=True, help="Close no holes: fit an open surface as a thin slab.")
@click.option("--thickness", metavar="T", type=float, help="Of sheets, and the least of thin walls, in INPUT's units.")
@click.option("--smooth", is_flag=True, help="Fit a field whose curvature is right, with less detail.")
def sdf(**options: Any) -> None:
    """Fit a signed distance field to a surface.

    INPUT is a mesh (OBJ, PLY, STL, OFF, glTF, 3MF, COLLADA) or a point cloud (PLY, PCD, LAS, a table of text), at any
    position and scale. Without it, a built-in gear is fitted.

    DIR gets field.safetensors, surface.ply, preview.png, report.json and checkpoint.safetensors, also on Ctrl-C.
    """
    from cupynn.apps import fit_sdf

    report = _run(fit_sdf, **options)
    if report["faces"]:
        size = (
            f"{report['faces']:,} faces in {report['components']:,} {'closed' if report['closed'] else 'open'} piece(s)"
        )
        errors = f"mean distance {report['surface_error']:.2g}, normal error {report['normal_degrees']:.1f} degrees"
        click.echo(f"Surface: {size}; {errors}.")
    else:
        click.echo("Warning: surface.ply is empty. The fit needs more steps, or the input is too thin.", err=True)
    if report["full_run"] and not report["matches_input"]:
        raise SystemExit(_MISMATCH)


@fit.command()
@_shared_parameters
@click.option("--config", metavar="FILE", help="A tiny-cuda-nn JSON file: encoding, network, loss and optimizer.")
@click.option("--instant-ngp", is_flag=True, help="Derive what the config's grid leaves out, as instant-ngp does.")
def image(**options: Any) -> None:
    """Fit a field to a picture.

    INPUT is a PNG, a TIFF, an EXR, or any picture that Pillow reads. Without it, a built-in one is fitted.

    DIR gets field.safetensors, reconstruction.png, preview.png, report.json and checkpoint.safetensors, also on Ctrl-C.
    A TIFF or an EXR also gets a reconstruction in its own format.
    """
    from cupynn.apps import fit_image

    psnr = _run(fit_image, **options)["psnr"]
    click.echo("PSNR: not finite." if psnr is None else f"PSNR: {psnr:.2f} dB.")


@fit.command()
@_shared_parameters
@_SECONDS
@_DOWNSCALE
def nerf(**options: Any) -> None:
    """Fit a radiance field to photographs.

    INPUT is a Blender, instant-ngp or nerfstudio transforms file, a COLMAP model, IDR's cameras_sphere.npz, or a
    folder with one of them. Without it, a built-in scene is fitted. `cupynn render DIR` then draws new views.

    DIR gets radiance.safetensors, field.safetensors, preview.png, report.json and checkpoint.safetensors, also on
    Ctrl-C.
    """
    from cupynn.apps import fit_nerf

    _echo_psnr(_run(fit_nerf, **options))


@fit.command()
@_shared_parameters
@_SECONDS
@_DOWNSCALE
def neus(**options: Any) -> None:
    """Fit a surface to photographs.

    INPUT is as for `cupynn fit nerf`. DIR gets the same files, and surface.ply with vertex colours.
    """
    from cupynn.apps import fit_neus

    report = _run(fit_neus, **options)
    _echo_psnr(report)
    if not report["faces"]:
        raise click.ClickException("there is no surface")
    click.echo(f"Surface: {report['faces']:,} faces in {report['components']:,} closed piece(s).")


def _echo_psnr(report: dict[str, Any]) -> None:
    if report["psnr"] is None:
        click.echo("PSNR: unknown, since no view was held out.")
    else:
        click.echo(f"PSNR: {report['psnr']:.2f} dB over {len(report['psnr_by_view'])} held-out view(s), on black.")


def _run(function: Callable[..., Any], quiet: bool, **options: Any) -> dict[str, Any]:
    from cupynn.apps import FitError

    try:
        with plain_warnings():
            report = function(progress=not quiet, **options).report
    except (FitError, OSError) as error:
        raise click.ClickException(str(error)) from error
    except MemoryError as error:
        raise click.ClickException(f"out of memory ({error}); try a smaller --batch-size or model") from error
    except KeyboardInterrupt as interrupt:
        click.echo(f"{interrupt}; add --resume to go on." if interrupt.args else "Stopped.", err=True)
        raise SystemExit(_INTERRUPTED) from None
    done = f"{report['steps']:,} steps on {report['device']}"
    click.echo(f"Wrote {options['out']} after {done}, in {report['seconds']:.1f} s.")
    if report["skipped_steps"]:
        click.echo(f"Warning: {report['skipped_steps']:,} steps were skipped for a non-finite gradient.", err=True)
    return report
