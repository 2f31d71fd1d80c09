<?php
// A site that signs its visitors' tokens, answers the context hook, and embeds the widget.

const CHAT = 'http://127.0.0.1:8000';
const FACTS = [
    'open|close|hour|when' => 'The bakery is open from seven to four, every day but Monday.',
    'price|cost|much' => 'A loaf costs four euros, and a croissant two.',
    'where|address|find' => 'The bakery is at 12 Mill Lane, next to the bridge.',
];

function base64url(string $bytes): string
{
    return rtrim(strtr(base64_encode($bytes), '+/', '-_'), '=');
}

function token(): string
{
    session_start();
    $_SESSION['visitor'] ??= bin2hex(random_bytes(8));  // a real site has its user's id here
    $claims = [
        'sub' => $_SESSION['visitor'],
        'exp' => time() + 600,
        'system' => 'You work in a bakery. Answer briefly, from the facts given.',
    ];
    $signed = base64url('{"alg":"HS256","typ":"JWT"}') . '.' . base64url(json_encode($claims));
    return $signed . '.' . base64url(hash_hmac('sha256', $signed, getenv('EARLYFILL_AUTH_SECRET'), true));
}

// It is called with unsent text, so it stores and logs nothing.
function context(): string
{
    if (!hash_equals('Bearer ' . getenv('EARLYFILL_HOOK_KEY'), $_SERVER['HTTP_AUTHORIZATION'] ?? '')) {
        http_response_code(401);
        exit;
    }
    $text = json_decode(file_get_contents('php://input'), true)['text'];
    $found = array_filter(FACTS, fn ($words) => preg_match("/$words/i", $text), ARRAY_FILTER_USE_KEY);
    return json_encode(['context' => implode("\n", $found)]);
}

header('Cache-Control: no-store');
switch (parse_url($_SERVER['REQUEST_URI'], PHP_URL_PATH)) {
    case '/token':
        exit(token());
    case '/context':
        header('Content-Type: application/json');
        exit(context());
}
?>
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>The bakery</title>
<main>
    <h1>The bakery</h1>
    <earlyfill-chat placeholder="How much is a loaf?"></earlyfill-chat>
</main>
<script>
    document.querySelector("earlyfill-chat").getToken = async () => {
        const answer = await fetch("/token");
        // An error page is no token. After an exception, the widget says so and asks again.
        if (!answer.ok || answer.redirected) throw new Error(`No token: ${answer.status}`);
        return answer.text();
    };
</script>
<script type="module" src="<?= CHAT ?>/earlyfill.js"></script>
