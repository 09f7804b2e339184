import pytest

from gateway_middleware.planner.request_log import Layout, TraceError, read_trace

HEADER = "timestamp,input_tokens,output_tokens\n"
TWO_REQUESTS = [(0, 1200, 0, 30), (90, 40, 0, 5)]


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(content, **layout):
        path = tmp_path / "trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        trace = read_trace(path, Layout(**layout)).trace
        times = [round(time - trace.time[0], 3) for time in trace.time]
        return list(zip(times, trace.input, trace.cached, trace.output, strict=True))

    return read_rows


def make_csv(first, second):
    return f'{HEADER}"{first}",1200,30\n"{second}",40,5\n'


@pytest.mark.parametrize(
    "content",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n0,1200,30\n90,40,5",
        "\ufeffCreated At;Prompt Tokens;Completion Tokens\r\n0;1 200;30\r\n90,0;40,0;5\r\n",
        "ts\tinput\toutput\r0\t1200\t30\r90\t40\t5\r",
        "t  input  output\n0  1200  30\n90  40  5\n",
        "sep=|\ntime|tokens_in|tokens_out|\n0|1200|30\n90|40|5|\n",
        f'Report of input and output by time\n,,\n{HEADER}\n90,40.0,5\n,,\n{HEADER}0,"1,200",30\n',
        'time,input,input_tokens,output_tokens\n0,"two\n{lines}, ""quoted""",1200,30\n90,,40,5\n',
        "Date,Time,input,output\n2027-01-31,23:59:00,1200,30\n2027-02-01,0:00:30,40,5\n",
        "offset_ms,input,output\n500,1200,30\n90500,40,5\n",
        b"time,who,input,output\n0,Ren\xe9\x00,1200,30\n90,,40,5\n",
        '{"timestamp":0,"input_length":1200,"output_length":30,"hash_ids":[1]}\n'
        '{"timestamp":90000,"input_length":40,"output_length":5,"hash_ids":[]}\n',
        "timestamp,request_time,input,output\n0,0.2,1200,30\n90,75,40,5",
        '{"ts":0,"input":1200,"output":30,"ttft":NaN,"text":"\\ud83d"}\n{"ts":90,"input":40,"output":5}',
        '{"ts":0,"promptTokenCount":1200,"candidatesTokenCount":10,"thoughtsTokenCount":20}\n'
        '{"ts":90,"promptTokenCount":30,"toolUsePromptTokenCount":10,"candidatesTokenCount":5}',
        'Export\n{"created":1800000090,"usage":{"prompt_tokens":40,"completion_tokens":"5"}}\n\n# note\n'
        '{"usage":{"completion_tokens":30.0,"prompt_tokens":1200},"created":1800000000}',
    ],
)
def test_export_layouts_are_parsed(read_rows, content):
    assert read_rows(content) == TWO_REQUESTS


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *((1_800_000_000 * 1000**power, 1_800_000_090 * 1000**power) for power in range(4)),
        ("2027-01-31 23:59:00.1234567", "2027-02-01T00:00:30.1234567"),
        ("2027-01-31T23:59:00Z", "2027-02-01 01:00:30+01:00"),
        ("2027-01-31 23:59:00 UTC", "2027-01-31 19:00:30 -0500"),
        ("1/31/2027 11:59 PM", "2/1/2027 12:00:30 AM"),
        ("31.01.27 23:59", "01.02.27 00:00:30"),
        ("01/02/2027 10:00", "01/02/2027 10:01:30"),
        ("Jan 31, 2027 @ 23:59:00.000", "Feb 1, 2027 @ 00:00:30.000"),
        ("31/Jan/2027:23:59:00 +0000", "Mon, 01 Feb 2027 00:00:30 GMT"),
    ],
)
def test_times_are_dates_or_numbers(read_rows, first, second):
    assert read_rows(make_csv(first, second)) == TWO_REQUESTS


@pytest.mark.parametrize(
    ("separator", "times", "seconds"),
    [
        (";", ["111,375", "0,25"], 111.125),
        (";", ["111.375", "0.25"], 111.125),
        (";", ["1.000", "1.090,5"], 90.5),
        (";", ["1 000", "1 090,5"], 90.5),
        (",", ['"1,000"', '"1,090.375"'], 90.375),
        (",", ["1.000", "91.375"], 90.375),
        (",", [".5", "1e2"], 99.5),
    ],
)
def test_decimal_separator_is_inferred_from_the_column(read_rows, separator, times, seconds):
    rows = [("time_s", "input", "output"), *((time, "1", "1") for time in times)]
    assert read_rows("\n".join(map(separator.join, rows)))[1][0] == seconds


def test_thousands_option_never_drops_a_decimal_separator(read_rows):
    with pytest.raises(TraceError, match=r"line 2: the time is '0\.25', but according to --thousands"):
        read_rows("t;input;output\n0.25;1.200;30\n90.5;40;5", thousands=".")


def test_cached_tokens_are_part_of_the_input_in_every_format(read_rows):
    assert read_rows(
        '{"ts":0,"prompt_tokens":10,"completion_tokens":1}\n'
        '{"ts":70,"prompt_tokens":10,"completion_tokens":1,"prompt_tokens_details":{"cached_tokens":6}}\n'
        '{"ts":80,"input_tokens":1,"output_tokens":1,"cache_read_input_tokens":6,"cache_creation_input_tokens":3}'
    ) == [(0, 10, 0, 1), (70, 10, 6, 1), (80, 10, 6, 1)]


@pytest.mark.parametrize(
    ("content", "error", "layout"),
    [
        (make_csv(0, 90_000), "line 3: .* what unit", {"time_unit": "ms"}),
        (make_csv(46418.5, 46418.5 + 90 / 86_400), "line 3: .* dates are in days", {"time_unit": "days"}),
        (
            make_csv("1/2/27 23:59", "2/2/27 0:00:30"),
            "line 3: '2/2/27' may have the day",
            {"date_order": "dmy"},
        ),
        (make_csv(20270131235900, 20270201000030), "line 3: .* what unit", {"time_format": "%Y%m%d%H%M%S"}),
        (
            make_csv("1,000", "1,090"),
            "line 2: .* thousands or decimals",
            {"thousands": ",", "time_unit": "s"},
        ),
        ("t;input;output\n0;1.200;30\n90;40;5", "line 2: 'input' .* thousands or", {"thousands": "."}),
        ("t;input;output\n0;1,200;30\n90;40;5", "line 2: 'input' .* thousands or", {"thousands": ","}),
        ("ts,created,input,output\n1,0,1200,30\n2,90,40,5", "line 1: 'ts' and", {"time_column": "CREATED"}),
        ("date,time,input,output\n0,7,1200,30\n90,9,40,5", "line 2: .* time of day", {"time_column": "date"}),
        ("Title\nt,a,output\n0,1200,30\n90,40,5", "line 2: there is no input column", {"input_column": "a"}),
        ("t_s;input;output\n910;1200;30\n1.000;40;5", "line 3: .* thousands or", {"thousands": "."}),
        (
            "t_ms,input,output\n1200000000,1200,30\n1200090000,40,5",
            "line 2: .* or be Unix",
            {"time_unit": "ms"},
        ),
        (
            "time,request_time,input,output\n0,1,1200,30\n90,75,40,5",
            "line 1: 'time' and",
            {"time_column": "time"},
        ),
        ("timestamp,input_length,output_length\n0,1200,30\n90000,40,5", "what unit", {"time_unit": "ms"}),
        (make_csv(0, 90).encode("utf-16"), "not UTF-8", {"encoding": "utf-16"}),
    ],
)
def test_ambiguous_file_is_rejected_until_an_option_resolves_it(read_rows, content, error, layout):
    with pytest.raises(TraceError, match=error) as error_info:
        read_rows(content)
    assert "--" in str(error_info.value)
    assert read_rows(content, **layout) == TWO_REQUESTS


@pytest.mark.parametrize(
    "content", [f"{HEADER}0,7,1\n90,,NaN", '{"ts":0,"input":7,"output":1}\n{"ts":90,"usage":null}']
)
def test_missing_usage_counts_as_zero_only_with_blank_as_zero(read_rows, content):
    with pytest.raises(TraceError, match=r"line [23]: "):
        read_rows(content)
    assert read_rows(content, blank_as_zero=True) == [(0, 7, 0, 1), (90, 0, 0, 0)]


@pytest.mark.parametrize(
    ("content", "error"),
    [
        ("", "is empty"),
        (HEADER, "has no requests"),
        (f"{HEADER}0,1,1\n\n90,1,200,5", "line 4: the header has 3 cells, and this row has 4"),
        (f"{HEADER}0,1,1\n90,1", "line 3: the header has 3 cells, and this row has 2"),
        (f'{HEADER}0,"1,1\n90,1,1\n', "line 2: is not valid CSV"),
        (f"{HEADER}0,-1,1", "line 2: 'input_tokens' is '-1'"),
        (f"{HEADER}0,1,1.5", "line 2: 'output_tokens' is '1.5'"),
        (f"{HEADER}0,1,1e30", "line 2: 'output_tokens' is '1e30'"),
        (f"{HEADER}0,{'a private prompt ' * 9},1", "line 2: 'input_tokens' is a long value"),
        (f"{HEADER}0,1,1\nTotal,1,1", "line 3: 'Total' is not a time.* remove the row"),
        (f"{HEADER}0,1,1\nTotal (2 rows),1,1", "line 3: .* remove the row"),
        (make_csv("2027-01-31 10:00", "Gesamtergebnis"), "line 3: .* remove the row"),
        ("date,time,input,output\n2027-01-31,10:00,1,1\nTotal,,1,1", "line 3: 'Total' .* remove the row"),
        (make_csv("15:46.6", "17:16.6"), "line 2: '15:46.6' .* export lost"),
        (make_csv("15:46,6", "17:16,6"), "line 2: '15:46,6' .* export lost"),
        ("date,time,input,output\n2027-01-31,15:46.6,1,1", "line 2: .* export lost"),
        (make_csv("1.70016E+12", "1.70016E+12"), r"line 2: '1.70016E\+12' .* export lost"),
        (make_csv("1.70016E+12", "1.70017E+12"), r"line 2: '1.70016E\+12' .* export lost"),
        (make_csv("1.7e+09", "1.70001e+09"), "line 2: .* export lost"),
        (make_csv("", 90), "line 2: the time is blank"),
        (
            make_csv("0.5", "90,5"),
            "line 3: the time is '90,5', but according to line 2 the decimal separator is '.'",
        ),
        ('{"t":NaN,"input":1,"output":1}', "line 1: nan is not a time"),
        ('{"t":0,"input":1,"output":1}\n[1]', "line 2: is not a JSON object"),
        (make_csv("nan", 90), "line 2: 'nan' is not a time"),
        (make_csv("2027-01-30", "2027-01-31"), "line 2: '2027-01-30' is not a time"),
        (make_csv(1_800_000_000, 1_800_000_090_000), "line 3: .* on line 2 .* what unit"),
        (make_csv("2027-01-31 10:00Z", "2027-01-31 10:05"), "line 3: .* no time zone, and line 2 has"),
        (
            make_csv("13/01/2027 10:00", "01/14/2027 10:00"),
            "line 3: '01/14/2027' is not a date in the order dmy",
        ),
        (make_csv("2027-01-31 10:00", "1970-01-01 00:00"), "line 3: .* five years before that on line 2"),
        ("t,input,cached,output\n0,5,6,1", "line 2: 6 tokens are cached, of 5"),
        ("t,requests,input,output\n0,50,6,1", "line 1: 'requests' suggests that each row is a total"),
        ('{"t":0,"input":1,"output":1}\n{"t":1,', "line 2: is not a JSON object"),
        ('{"t":0,"input":true,"output":1}', "line 1: 'input' is True"),
        ('{"t":0,"input":1,"output":1}\n{"t_ms":9,"input":1,"output":1}', "line 2: .* another unit"),
        ('[\n{"t":0,"input":1,"output":1}]', "is one JSON array"),
    ],
)
def test_invalid_file_error_names_the_line(read_rows, content, error):
    with pytest.raises(TraceError, match=error):
        read_rows(content)


def test_missing_cached_column_is_an_error_when_requested(read_rows):
    with pytest.raises(TraceError, match="--cached-column"):
        read_rows(make_csv(0, 90), cached_column="hits")


@pytest.mark.parametrize(
    ("times", "layout"),
    [
        (("1.700160000000E+12", "1.700160090000E+12"), {}),
        (("1.7e+09", "1700000090"), {}),
        (("1e10", "1e11"), {"time_unit": "ns"}),
    ],
)
def test_lossless_exponent_is_parsed(read_rows, times, layout):
    assert read_rows(make_csv(*times), **layout) == TWO_REQUESTS
