"""What transformers' own processors make of conversations with media.

Its video processors need torchvision, so they run in a process of their own, which alone can import that.
"""

import pickle
import subprocess
import sys
import types
from pathlib import Path

_TORCHVISION = Path(__file__).parents[2] / ".tools" / "packages" / "torchvision"


def process(jobs):
    """A model's inputs for each job: a folder, one turn's parts, and the processor's keys.

    A part is a text, a picture, an array of samples, or the path of a video.
    """
    done = subprocess.run([sys.executable, "-P", __file__], input=pickle.dumps(jobs), capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def kind_of(part):
    kinds = (str, "text"), (Path, "video")
    return next((kind for own, kind in kinds if isinstance(part, own)), "image" if hasattr(part, "mode") else "audio")


def _fetch_with_pyav(paths, sample_indices_fn=None):
    """transformers' own decoding, but not its default, which needs another library."""
    from transformers.video_utils import load_video

    pairs = [load_video(path, backend="pyav", sample_indices_fn=sample_indices_fn) for path in paths]
    return list(zip(*pairs, strict=True))


def _process(folder, parts, options):
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(folder)
    if hasattr(processor, "image_processor"):  # torchvision's filters round otherwise than Pillow's
        processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    if hasattr(processor, "video_processor"):
        processor.video_processor.fetch_videos = _fetch_with_pyav
    content = [{"type": (kind := kind_of(part)), kind: str(part) if kind == "video" else part} for part in parts]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )
    return dict(inputs)


if __name__ == "__main__":
    sys.path.insert(0, str(_TORCHVISION))
    # It would register operations of its compiled part, which is for another build of torch.
    sys.modules["torchvision._meta_registrations"] = types.ModuleType("unused")
    results, sys.stdout = sys.stdout.buffer, sys.stderr
    pickle.dump([_process(*job) for job in pickle.load(sys.stdin.buffer)], results)
