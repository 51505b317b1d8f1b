"""A point-to-point link: carries the TUN device `ppp` in UDP between two addresses."""

import fcntl
import os
import select
import socket
import struct
import sys
import time

TUNSETIFF = 0x400454CA
TUN_WITHOUT_PACKET_INFO = 0x1001

tun = os.open("/dev/net/tun", os.O_RDWR)
fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH", b"ppp", TUN_WITHOUT_PACKET_INFO))
link = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
link.bind((sys.argv[1], 9000))
print("ready", flush=True)
end = time.monotonic() + 120
while time.monotonic() < end:
    readable, _, _ = select.select([tun, link], [], [], 1)
    try:
        if tun in readable:
            link.sendto(os.read(tun, 2000), (sys.argv[2], 9000))
        if link in readable:
            os.write(tun, link.recv(2000))
    except OSError:
        # The device is not up yet.
        continue
