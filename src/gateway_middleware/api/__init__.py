"""The management API: HTTP routes over the operations in `management`."""
