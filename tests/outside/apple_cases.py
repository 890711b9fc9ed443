"""Prints requests that are signed in many good and bad ways, each with the verdict of Apple's own library.

It reads root.pem, which holds a root and its key, and ours.json, which tallyhook has signed under that.
"""

import base64
import json
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path

from appstoreserverlibrary.models.Environment import Environment
from appstoreserverlibrary.signed_data_verifier import SignedDataVerifier, VerificationException
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.algorithms import ECAlgorithm

BUNDLE, NOW, DAY = "com.example.app", datetime.now(UTC), timedelta(days=1)
SIGNED_AT = NOW - 10 * DAY
LEAF_MARKER, ISSUER_MARKER = "1.2.840.113635.100.6.11.1", "1.2.840.113635.100.6.2.1"
PEM = Path("root.pem").read_bytes()
ROOT = x509.load_pem_x509_certificate(PEM), serialization.load_pem_private_key(PEM, None)


def der(certificate):
    return certificate.public_bytes(serialization.Encoding.DER)


def certify(parent, marker, is_ca, curve, start=NOW - 99 * DAY, end=NOW + 99 * DAY, signs=None, name=None):
    key, signs = ec.generate_private_key(curve), is_ca if signs is None else signs
    name = name or x509.Name.from_rfc4514_string(f"CN={uuid.uuid4()}")
    issuer, issuer_key = (parent[0].subject, parent[1]) if parent else (name, key)
    own_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    issuer_id = parent[0].extensions.get_extension_for_class(type(own_id)).value if parent else own_id
    builder = x509.CertificateBuilder(issuer, name, key.public_key(), x509.random_serial_number())
    builder = builder.not_valid_before(start).not_valid_after(end)
    for extension, is_critical in [
        (x509.BasicConstraints(is_ca, None), True),
        (x509.KeyUsage(True, False, False, False, False, signs, False, False, False), True),
        (own_id, False),
        (x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(issuer_id), False),
        (x509.UnrecognizedExtension(x509.ObjectIdentifier(marker), b"\x05\x00"), False),
    ]:
        builder = builder.add_extension(extension, is_critical)
    return builder.sign(issuer_key, hashes.SHA384()), key


def signer(root=ROOT, issuer=(), leaf=(), arrange=lambda chain: chain, alg="ES256", key=None, skips_issuer=False):
    middle = certify(root, **{"marker": ISSUER_MARKER, "is_ca": True, "curve": ec.SECP384R1()} | dict(issuer))
    terms = {"marker": LEAF_MARKER, "is_ca": False, "curve": ec.SECP256R1()} | dict(leaf)
    end = certify(root if skips_issuer else middle, **terms)
    chain = [base64.b64encode(der(one[0])).decode() for one in [end, middle, root]]

    def encode(part):
        return base64.urlsafe_b64encode(part).rstrip(b"=").decode()

    def sign(payload):
        payload = payload | {"signedDate": int(SIGNED_AT.timestamp() * 1000)}
        text = ".".join(encode(json.dumps(part).encode()) for part in [{"alg": alg, "x5c": arrange(chain)}, payload])
        algorithm = ECAlgorithm(hashes.SHA384 if alg == "ES384" else hashes.SHA256)
        return f"{text}.{'' if alg == 'none' else encode(algorithm.sign(text.encode(), key or end[1]))}"

    return sign


GOOD = signer()
SIGNERS = {
    "the usual chain": GOOD,
    "a leaf that expired after it signed": signer(leaf={"end": SIGNED_AT + DAY}),
    "junk for the third certificate": signer(arrange=lambda chain: [*chain[:2], "junk"]),
    "a leaf that had expired": signer(leaf={"end": SIGNED_AT - DAY}),
    "a leaf that was not yet valid": signer(leaf={"start": SIGNED_AT + DAY}),
    "an issuer that had expired": signer(issuer={"end": SIGNED_AT - DAY}),
    "a leaf with no marker": signer(leaf={"marker": "1.2.3"}),
    "an issuer with the leaf's marker": signer(issuer={"marker": LEAF_MARKER}),
    "an issuer that is no authority": signer(issuer={"is_ca": False}),
    "an issuer that may not sign certificates": signer(issuer={"signs": False}),
    "a leaf straight from the root": signer(skips_issuer=True),
    "another root of the same name": signer(root=certify(None, "1.2.3", True, ec.SECP384R1(), name=ROOT[0].subject)),
    "two certificates": signer(arrange=lambda chain: chain[:2]),
    "four certificates": signer(arrange=lambda chain: [*chain, chain[2]]),
    "no certificates": signer(arrange=lambda chain: None),
    "the chain backwards": signer(arrange=lambda chain: chain[::-1]),
    "another key": signer(key=ec.generate_private_key(ec.SECP256R1())),
    "ES384": signer(alg="ES384", leaf={"curve": ec.SECP384R1()}),
    "HS256": signer(alg="HS256"),
    "no algorithm": signer(alg="none"),
}
CHANGES = {
    "another bundle": {"bundleId": "com.example.other"},
    "production": {"environment": "Production"},
    "Xcode": {"environment": "Xcode"},
    "no environment": {"environment": None},
}
PARTS = ["the notification", "its transaction", "its renewal"]


def request(part, sign=GOOD, changes=()):
    changes = dict(changes)

    def signed(name, payload):
        return sign(payload | changes) if part == name else GOOD(payload)

    ids = {"bundleId": BUNDLE, "environment": "Sandbox"}
    data = ids | {"signedTransactionInfo": signed(PARTS[1], ids), "signedRenewalInfo": signed(PARTS[2], ids)}
    data |= changes if part == PARTS[0] else {}
    notification = {"notificationType": "TEST", "notificationUUID": str(uuid.uuid4()), "data": data}
    return json.dumps({"signedPayload": signed(PARTS[0], notification)})


def is_accepted(body):
    verifier = SignedDataVerifier([der(ROOT[0])], False, Environment.SANDBOX, BUNDLE)
    try:
        data = verifier.verify_and_decode_notification(json.loads(body)["signedPayload"]).data
        verifier.verify_and_decode_signed_transaction(data.signedTransactionInfo)
        verifier.verify_and_decode_renewal_info(data.signedRenewalInfo)
    except VerificationException:
        return False
    return True


bodies = {"what tallyhook signs": Path("ours.json").read_text()}
assert is_accepted(bodies["what tallyhook signs"])
for part in PARTS:
    bodies |= {f"{part}: {name}": request(part, sign) for name, sign in SIGNERS.items()}
    bodies |= {f"{part}: {name}": request(part, changes=changes) for name, changes in CHANGES.items()}
print(json.dumps([{"name": name, "body": body, "is_accepted": is_accepted(body)} for name, body in bodies.items()]))
