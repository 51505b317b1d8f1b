"""Opens and seals ESP with scapy. Each line of the file is a job, and gets a line of output."""

import hmac
import sys
from pathlib import Path

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from scapy.layers.inet import IP
from scapy.layers.ipsec import ESP, SecurityAssociation

ALGORITHMS = {"gcm": "AES-GCM", "poly1305": "CHACHA20-POLY1305", "cbc": "AES-CBC"}


def signed(packet, auth_key, high):
    text = packet[:-16] + int(high).to_bytes(4, "big")
    return packet[:-16] + hmac.digest(bytes.fromhex(auth_key), text, "sha256")[:16]


def gmac(packet, key):
    """RFC 4543, which scapy 2.5 lacks. It is sealed again with another IV."""
    cipher, salt = AESGCM(key[:16]), key[16:]
    cipher.decrypt(salt + packet[8:16], packet[-16:], packet[:-16])
    text = packet[:8] + b"other IV" + packet[16:-16]
    sealed = text + cipher.encrypt(salt + text[8:16], b"", text)
    return text[16 : -2 - text[-2]].hex(), sealed.hex()


for line in Path(sys.argv[1]).read_text().splitlines():
    cipher, key, auth_key, high, low, packet = line.split(",")
    if cipher == "unencrypted":
        print(*gmac(bytes.fromhex(packet), bytes.fromhex(key)))
        continue
    outer = IP(src="198.18.1.1", dst="198.18.1.2")
    sa = SecurityAssociation(
        ESP,
        spi=0x1001,
        seq_num=int(low) + 1,
        crypt_algo=ALGORITHMS[cipher.split("-")[1]],
        crypt_key=bytes.fromhex(key),
        auth_algo="SHA2-256-128" if auth_key else None,
        auth_key=bytes.fromhex(auth_key) or None,
        tunnel_header=outer,
        esn_en=high != "",
        esn=int(high or 0),
    )
    packet = bytes.fromhex(packet)
    # scapy 2.5 leaves the high half of the number out of an HMAC (RFC 4303, 3.3.2.1).
    by_hand = auth_key != "" and high != ""
    inner = sa.decrypt(IP(bytes(IP(proto=50) / packet)), verify=not by_hand)
    sealed = bytes(sa.encrypt(inner)[ESP])
    if by_hand:
        assert packet == signed(packet, auth_key, high)
        sealed = signed(sealed, auth_key, high)
    print(bytes(inner).hex(), sealed.hex())
