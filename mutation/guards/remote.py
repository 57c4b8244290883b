"""Broken guards of the link, of remote transactions, and of the release for a dead owner."""

from mutation.guard import Guard

_TLS = "tests/link/test_tls.py::"
_DEAD = "tests/router/test_dead_owners.py::test_nothing_else_passes_for_death"


def _simulated(scene: str, fault: str) -> str:
    return f"models/test_links.py::test_no_fault_at_any_step_breaks_a_promise[{scene}-{fault}]"


GUARDS = [
    Guard(
        "dead owner: silence passes for death",
        "DEAD-2",
        "_lock",
        "fcntl.flock(descriptor, mode | fcntl.LOCK_NB)",
        "pass",
        _DEAD + "[silence]",
    ),
    Guard(
        "dead owner: a copy of the folder passes for the folder",
        "DEAD-2",
        "folder_identity",
        'f"{boot} {status.st_dev} {status.st_ino}"',
        "boot",
        _DEAD + "[a copied folder]",
    ),
    Guard(
        "dead owner: a folder that was moved is unlocked",
        "DEAD-2",
        "Workdir.new_folder",
        "if stale not in self._with_notes:",
        "if True:",
        _DEAD + "[a moved folder]",
    ),
    Guard(
        "dead owner: nobody looks, so a kill costs a term",
        "DEAD-3",
        "Epoch.__enter__",
        "elif not self._services.release_if_owner_is_dead(self.key):",
        "else:",
        _simulated("a transaction on one machine", "the owner is killed"),
    ),
    Guard(
        "remote: a commit whose answer is lost counts as refused",
        "REMOTE-4",
        "RemoteCommit.commit",
        "if self._is_committing:",
        "if False:",
        _simulated("a transaction", "the link is dropped"),
    ),
    Guard(
        "remote: the owner answers a commit before its flush",
        "REMOTE-3",
        "TransactionServer._finish",
        "work.commit.end(error, acknowledge=acknowledge)",
        "pass",
        _simulated("a transaction", "the owner is killed"),
    ),
    Guard(
        "remote: the owner commits what a lost caller has left",
        "REMOTE-4",
        "TransactionServer.serve",
        "self._discard()",
        "self._work and (vars(self._work.transaction).update(_refusal=None)"
        " or self._commit_and_finish(self._work, self._work.commit.commit_locally))",
        _simulated("a transaction", "the link is dropped"),
    ),
    Guard(
        "remote: work whose link was lost is run again",
        "REMOTE-2",
        "TenantRef.run",
        "return self._commit(False, strict, self._timeout(timeout)).run(work)",
        "try: return self._commit(False, strict, None).run(work)\n"
        "except FencedError: return self._commit(False, strict, None).run(work)",
        _simulated("a transaction", "the link is dropped"),
    ),
    Guard(
        "remote: a read ends unanswered although it saw an unflushed commit",
        "COPY-5",
        "RemoteCommit._may_end_unanswered",
        "(is_plain_read and self._is_settled)",
        "is_plain_read",
        _simulated("a read of an unflushed commit", "the owner is killed"),
    ),
    Guard(
        "remote: an exception quotes rows that its lost owner never stored",
        "COPY-5",
        "RemoteCommit._roll_back",
        "if not self._is_settled:",
        "if False:",
        _simulated("a rollback after an unflushed commit", "the owner is killed"),
    ),
    Guard(
        "remote: a frozen caller keeps the lock",
        "REMOTE-6",
        "Link._keep_alive",
        "if now - self._heard_at > self.silence_s:",
        "if now - self._heard_at > 2 * self.silence_s:",
        _simulated("a transaction", "the caller freezes"),
    ),
    Guard(
        "link: a client needs no certificate",
        "LINK-2",
        "_identity",
        "context.verify_mode = ssl.CERT_REQUIRED",
        "server.verify_mode = ssl.CERT_OPTIONAL",
        _TLS + "test_a_client_without_the_right_certificate_is_told_nothing[no certificate]",
    ),
    Guard(
        "link: the caller takes any certificate",
        "LINK-2",
        "_identity",
        "return _Identity(name, client, server)",
        "client.check_hostname, client.verify_mode = False, ssl.CERT_NONE\n"
        "return _Identity(name, client, server)",
        _TLS + "test_a_listener_with_a_strangers_certificate_is_told_nothing",
    ),
    Guard(
        "link: every key gives the same certificate",
        "LINK-2",
        "_identity",
        ".derive(key)",
        ".derive(_PURPOSE)",
        _TLS + "test_a_caller_needs_one_of_the_owners_keys",
    ),
    Guard(
        "link: an older TLS is let in",
        "LINK-2",
        "_identity",
        "context.minimum_version = ssl.TLSVersion.TLSv1_3",
        "pass",
        _TLS + "test_an_older_tls_is_refused",
    ),
    Guard(
        "link: the owner waits for ever for a caller to read",
        "LINK-4",
        "TlsStream.send_raw",
        "max(timeout, 0) * 1000",
        "None",
        _TLS + "test_a_client_that_reads_nothing_loses_its_transaction",
    ),
]
