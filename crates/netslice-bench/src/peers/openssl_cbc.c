/* AES-128-CBC and HMAC-SHA-256 from OpenSSL, one after the other, on packets of one length.
 * Usage: openssl_cbc LENGTH SECONDS. Prints Gbit/s for sealing, and for opening. */
#include <openssl/core_names.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* As in ESP, the SPI, the sequence number and the IV come before the payload, and the ICV after it. */
enum { BATCH = 64, HEADER = 24, ICV = 16 };

static unsigned char packets[BATCH][2048];

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int cipher(EVP_CIPHER_CTX *context, unsigned char *packet, int len)
{
    return EVP_CipherInit_ex2(context, NULL, NULL, packet + 8, -1, NULL) &&
           EVP_Cipher(context, packet + HEADER, packet + HEADER, len) > 0;
}

static int sign(EVP_MAC_CTX *context, const unsigned char *packet, int len, unsigned char *tag)
{
    size_t written;
    return EVP_MAC_init(context, NULL, 0, NULL) && EVP_MAC_update(context, packet, HEADER + len) &&
           EVP_MAC_final(context, tag, &written, 32);
}

int main(int count, char **arguments)
{
    if (count == 2 && strcmp(arguments[1], "--version") == 0)
        return puts(OpenSSL_version(OPENSSL_VERSION)) < 0;
    if (count != 3)
        return 2;
    const int payload = atoi(arguments[1]), len = (payload + 2 + 15) / 16 * 16;
    const unsigned char key[32] = {1};
    const OSSL_PARAM digest[] = {OSSL_PARAM_utf8_string(OSSL_MAC_PARAM_DIGEST, "SHA256", 6),
                                 OSSL_PARAM_END};
    EVP_CIPHER_CTX *sealer = EVP_CIPHER_CTX_new(), *opener = EVP_CIPHER_CTX_new();
    EVP_MAC_CTX *hmac = EVP_MAC_CTX_new(EVP_MAC_fetch(NULL, "HMAC", NULL));
    int ok = len < 1900 && EVP_EncryptInit_ex2(sealer, EVP_aes_128_cbc(), key, key, NULL) &&
             EVP_DecryptInit_ex2(opener, EVP_aes_128_cbc(), key, key, NULL) &&
             EVP_MAC_init(hmac, key, sizeof key, digest);
    double sealing = 0, opening = 0, bits = 0;
    while (ok && sealing + opening < atof(arguments[2])) {
        const double start = now();
        for (int n = 0; n < BATCH; n++)
            ok &= cipher(sealer, packets[n], len) &&
                  sign(hmac, packets[n], len, packets[n] + HEADER + len);
        const double middle = now();
        for (int n = 0; n < BATCH; n++) {
            unsigned char tag[32];
            ok &= sign(hmac, packets[n], len, tag) &&
                  CRYPTO_memcmp(tag, packets[n] + HEADER + len, ICV) == 0 &&
                  cipher(opener, packets[n], len) && packets[n][HEADER + len - 1] == 0;
        }
        sealing += middle - start;
        opening += now() - middle;
        bits += 8.0 * BATCH * payload;
    }
    printf("%f %f\n", bits / sealing / 1e9, bits / opening / 1e9);
    return !ok;
}
