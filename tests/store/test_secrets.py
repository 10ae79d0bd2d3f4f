"""Whatever reads a folder leaves out its secrets and its links, and says what it did."""

from pathlib import Path

import pytest

from localspec.chat.attachments import read_attachments
from localspec.errors import LocalspecError
from localspec.llm.lookup_texts import read_corpus
from localspec.prompts.reader import Inputs, Reader
from localspec.store.credentials import holds_a_secret, is_named_like_a_secret
from testkit.clients.commands import symlink
from testkit.pairs import Notices
from testkit.prompt_files import saved

FILLER = "a1B2" * 10  # The samples are put together here, so that this file holds no key.
KEY = f"-----BEGIN OPENSSH PRIVATE KEY-----\n{FILLER}\n"


def attached(top, notices):
    return [each.text for each in read_attachments(str(top), 4096, notices)]


def searched(top, notices):
    return read_corpus([str(top)], notices)


def learned(top, notices):
    reader = Reader(Inputs([str(top)]), notices, for_training=True)
    texts = [content.document for _, content in reader]
    notices.notice("\n".join(reader.inventory.lines()))
    return texts


@pytest.mark.parametrize("read", [attached, searched, learned])
def test_only_the_users_work_goes_in_and_all_else_is_named(tmp_path, read):
    top, notices = tmp_path / "project", Notices()
    named = ["id_rsa_work", "key.ppk", "credentials.json", "secrets.yaml", "env.local", ".env"]
    for name in (*named, "target/out.txt", "target/CACHEDIR.TAG", "../outside/plain.txt"):
        saved(top / name, "private")
    saved(top / "deploy.md", KEY), saved(top / "config.py", 'DB_PASSWORD = "open-sesame"')
    saved(top / "app.py", "print(1)"), saved(top / "build" / "rules.py", "print(2)")
    links = {"notes.md": "../outside/plain.txt", "more": "../outside", "settings.md": ".env"}
    linked = [name for name, to in links.items() if symlink(top / name, to)]
    assert read(top, notices) == ["print(1)", "print(2)"]
    for name in (*named, *linked, "deploy.md", "config.py", "target", "app.py", "rules.py"):
        assert name in notices.text


@pytest.mark.parametrize("read", [attached, searched, learned])
def test_an_empty_path_is_not_the_current_folder(read):
    with pytest.raises(LocalspecError, match="A path is empty"):
        read("", Notices())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", f'{{"k": "{KEY}"}}'.replace("\n", "\\n")),
        ("a", "PuTTY-User-Key-File-3: ssh-ed25519"),
        ("a.md", f"Use ghp_{FILLER} to push."),
        ("a.py", f'client = Client("sk-proj-{FILLER}")'),
        ("a.sh", f"export AWS_SECRET_ACCESS_KEY={FILLER}"),
        ("a.yml", "db:\n  password: opensesame\n"),
        ("a.json", f'{{"apiKey": "{FILLER}"}}'),
        ("a.toml", 'url = "postgres://app:opensesame@db/app"'),
        ("a.py", "SECRET_KEY = 'x7!kq-2m'"),
    ],
)
def test_a_secret_is_known_by_its_text(name, text):
    assert holds_a_secret(text, Path(name))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("secrets.py", "def log_in(password: str, token: Token):\n    self.password = password\n"),
        ("tokenizer.json", '{"eos_token": "<|endoftext|>", "pad_token": "padding"}'),
        ("env.py", 'api_key = os.environ["API_KEY"]\npassword = getpass()\ntoken = tokens1'),
        ("compose.yml", "password: ${DB_PASSWORD}\nsecret: true\n"),
        ("en.json", '{"password": "Password"}'),
        ("README.md", "Set postgres://user:password@host. A task-list-of-1-very-long-name-here."),
        ("pem.py", 'HEAD = "-----BEGIN PRIVATE KEY-----"'),
    ],
)
def test_code_that_only_speaks_of_secrets_has_none(name, text):
    assert not is_named_like_a_secret(Path(name)) and not holds_a_secret(text, Path(name))
