"""Where the tokenizer comes from: a folder, or a download that holds nothing up."""

import asyncio
import logging
import threading
from concurrent.futures import Future
from pathlib import Path
from time import monotonic

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]  # mypy cannot read its __all__.

from ..args import RouterArgs
from .template import ChatTemplate
from .tokenizer import FILES, Tokenizer

log = logging.getLogger("fastlb.grpc")

_RETRY_SECS = 10  # A failed download is not tried again sooner than this.


class TokenizerSource:
    """Provides the one tokenizer that all gRPC workers share.

    A folder is loaded at once. A hub name is downloaded in a thread, and at most one download runs at a time.
    """

    def __init__(self, args: RouterArgs) -> None:
        """Raises ValueError for all that can be known without the network."""
        name = (args.tokenizer_path or args.model_path or "").strip()
        if not name:
            raise ValueError("grpc:// workers need a tokenizer: give the router --model-path or --tokenizer-path")
        self._name, self._flag = name, "--tokenizer-path" if args.tokenizer_path else "--model-path"
        self._template = _template_in(args.chat_template) if args.chat_template else None
        self._retry_at = 0.0
        self._loading: Future[Tokenizer] = Future()
        path = Path(name).expanduser()
        if path.exists():
            self._loading.set_result(self._load(path.parent if path.name == FILES[0] else path))
            return
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise ValueError(f"{self._flag} {name!r} is neither a folder nor a hub name") from None
        self._start_download()

    async def tokenizer(self) -> Tokenizer:
        """Wait for a running download. Raises OSError if the last download failed."""
        if self._loading.done() and self._loading.exception() and monotonic() > self._retry_at:
            self._start_download()
        loading = self._loading
        return loading.result() if loading.done() else await asyncio.wrap_future(loading)

    def _load(self, folder: Path) -> Tokenizer:
        try:
            return Tokenizer(folder, self._template)
        except Exception as error:  # Before 1.0, the tokenizers library raises no narrower class.
            raise ValueError(f"{self._flag} {self._name!r} holds no usable tokenizer: {error}") from None

    def _start_download(self) -> None:
        log.info("Fetching the tokenizer of %s", self._name)
        self._loading = Future()
        self._loading.set_running_or_notify_cancel()  # A waiter cannot cancel a future that is running.
        # In the loop's executor, the download would hold up Ctrl-C.
        threading.Thread(target=self._download, daemon=True).start()

    def _download(self) -> None:
        try:
            tokenizer = self._load(Path(snapshot_download(self._name, allow_patterns=list(FILES))))
        except Exception as error:
            self._retry_at = monotonic() + _RETRY_SECS
            cause = " ".join(str(error).split())
            self._loading.set_exception(OSError(f"no tokenizer from {self._flag} {self._name!r}: {cause}"))
        else:
            self._loading.set_result(tokenizer)


def _template_in(file: str) -> ChatTemplate:
    try:
        return ChatTemplate.in_file(Path(file).expanduser())
    except (OSError, ValueError) as error:
        raise ValueError(f"--chat-template {file!r} is no file with a Jinja template: {error}") from None
