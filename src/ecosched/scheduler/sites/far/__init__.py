"""What runs on a site. It needs the standard library, psutil and the tracker, and no network."""

PROTOCOL = 1
REPLY_MARK = b"ecosched-reply:"  # a login script may print before us
