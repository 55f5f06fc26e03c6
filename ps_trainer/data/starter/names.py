"""What the name of a column suggests. Each pattern is matched with the name's words, joined by `_`."""

import re

LABELS = ("label", "click", "clk", "isclick", "clicked", "y", "target", "conversion", "converted", "class")

_REQUESTS = "request|req|query|search|srch|session|pageview|page_view|pv|auction|slate|trace"
_ROWS = "row|impression|imp|event|log|sample|record|line|transaction|txn|bid|click"
REQUEST_ID = re.compile(rf"(ad_|bid_)?({_REQUESTS})_?(id|uuid|guid|key|no|number)|[qr]id|request")
ROW_ID = re.compile(
    rf"({_ROWS})_?(id|uuid|guid|key|no|num|number)|id|uuid|guid|index|unnamed_0|index_level_0"
)
TIME = re.compile(
    r"ts|time|date|datetime|.*time_?stamp|(event|log|request|click)_?(time|ts|date)|created_?at"
)
EPOCH = re.compile(r"(.*_)?(time|ts|date|at|epoch|unix|ms|millis)(_.*)?")  # a time, if its numbers fit
OUTCOME = re.compile(
    r"(is_?|has_|did_|was_)?(label|target|click|clk|non_?clk|purchase|buy|bought|conversion|convert|order"
    r"|install|attributed|book|booking|like|share|follow|comment|forward|cart|add_to_cart|finish)"
    r"(d|ed)?(_?\d+|_label|_flag|_bool)?|label_\w+|\w+_label"
)
AFTERWARDS = re.compile(
    r"(dwell|(watch|play|stay|read|view)_?(time|seconds|duration|ratio)|time_spent|revenue|gmv"
    r"|(purchase|order|conversion)_(amount|value|total))(_?time)?(_(s|sec|secs|seconds|ms|usd|eur|cents))?"
)
ENTITY = re.compile(
    r"(.*_)?(id|level|group|code|type|bucket|class|zip|hash|ip)|[a-z]{1,5}id|c\d+|\d+|(slot|column)\d+"
    r"|user|item|ad|product|sku|shop|seller|brand|author|video|movie|campaign|site|app|device|city|category"
    r"|visitor|customer|cookie|member|account|query|url|title"
)
VERSION = re.compile(r"(.*_)?(version|ver|release|firmware|sdk)")
AMOUNT = re.compile(
    r"i\d+|(n|num|nb)_.*|(.*_)?(count|cnt|num|price|amount|amt|cost|total|sum|avg|mean|age|day(?=s)|score|rate"
    r"|ratio|ctr|duration|ms|sec|second(?=s)|minute(?=s)|hour(?=s)|month(?=s)|year(?=s)|length|size|distance|km"
    r"|quantity|qty|click(?=s)|view(?=s)|visit(?=s)|order(?=s)|purchase(?=s)|impression(?=s)|like(?=s)"
    r"|follower|vote|point(?=s)|income|salary|revenue|spend|spent|budget|balance|fee|bid|cent|usd|eur|dollar"
    r"|byte|tenure|latency|stock|dense|value|weight|width|height|volume|temperature)s?([_\d].*)?"
)


def is_named(name: str, pattern: re.Pattern[str]) -> bool:
    """`userID`, `User ID` and `user-id` are all matched as `user_id`, as is RecBole's `user_id:token`."""
    name = re.sub(r":(token|float)(_seq)?$", "", name)
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name[:200]))
    return bool(pattern.fullmatch("_".join(words).lower()))
