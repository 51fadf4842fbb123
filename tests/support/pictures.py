"""Pictures to ask about, and transformers' processor to compare with."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}
# 64 x 64 pixels of level 90, as pillow-heif saves them. The library that Tercet uses only reads.
GREY_HEIC = (
    "AAAAHGZ0eXBoZWl4AAAAAG1pZjFoZWl4bWlhZgAAAU1tZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAAACJpbG9jAAAA"
    "AERAAAEAAQAAAAABcQABAAAAAAAAACkAAAAjaWluZgAAAAAAAQAAABVpbmZlAgAAAAABAABodmMxAAAAAA5waXRtAAAAAAABAAAAzWlwcnAAAACu"
    "aXBjbwAAAHFodmNDAQQIAAAAn/gAAAAA//AA/Pz4+AAADwNgAAEAF0ABDAH//wQIAAADAJ/4AAADAAD/ugJAYQABACZCAQEECAAAAwCf+AAAAwAA"
    "/8CCBBZbqSSmubAgAAADAyAAAAMAIWIAAQAGRAHBcYkSAAAAE2NvbHJuY2x4AAEADQAGgAAAABRpc3BlAAAAAAAAAEAAAABAAAAADnBpeGkAAAAA"
    "AQgAAAAXaXBtYQAAAAAAAAABAAEEgQIDBAAAADFtZGF0AAAAJSgBrgtwGUuzf//oJD4FVoePHjyFWrVq1atX7p6rcUeSSHlmcHA="
)


def noise(width, height, mode="RGB", seed=0):
    size = len(Image.new(mode, (width, height)).tobytes())
    return Image.frombytes(mode, (width, height), np.random.default_rng(seed).bytes(size))


def disc(colour):
    image = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(image).ellipse((80, 40, 240, 200), fill=colour)
    return image


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(content):
    content = content if isinstance(content, bytes) else encoded(content)
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def load_processor(folder):
    """With Pillow's resizing, whether or not torchvision is installed."""
    from transformers import AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

    tokenizer = AutoTokenizer.from_pretrained(folder)
    return Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, 64, tokenizer.chat_template)


def processed(processor, parts, **options):
    """transformers' inputs for one user's turn, whose parts are texts and pictures."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [part for part in parts if not isinstance(part, str)]
    return processor(text=text, images=[images], return_tensors="pt", **options)
